# De Jong and Wempe's (2009) method with Praat's own analyses. Prints a line of nucleus times for each listed file.
form Nuclei
    sentence list
endform
files = Read Strings from raw text file: list$
count = Get number of strings
for file to count
    selectObject: files
    path$ = Get string: file
    sound = Read from file: path$
    pitch = To Pitch (ac): 0.02, 30, 4, "no", 0.03, 0.25, 0.01, 0.35, 0.25, 450
    selectObject: sound
    intensity = To Intensity: 50, 0, "yes"
    loudest = Get maximum: 0, 0, "parabolic"
    floor = Get quantile: 0, 0, 0.99
    floor -= 25
    pauses = To TextGrid (silences): floor - loudest, 0.3, 0.1, "", "sounding"
    selectObject: intensity
    tops = To IntensityTier (peaks)
    points = Get number of points
    previous = undefined
    for point to points
        selectObject: tops
        time = Get time from index: point
        height = Get value at index: point
        if height > floor
            if previous <> undefined
                selectObject: intensity
                valley = Get minimum: previous, time, "none"
                selectObject: pauses
                stretch = Get interval at time: 1, previous
                label$ = Get label of interval: 1, stretch
                selectObject: pitch
                hertz = Get value at time: previous, "Hertz", "linear"
                if previousHeight - valley > 2 and label$ <> "" and hertz <> undefined
                    appendInfo: fixed$(previous, 4), " "
                endif
            endif
            previous = time
            previousHeight = height
        endif
    endfor
    appendInfoLine: ""
    removeObject: sound, pitch, intensity, pauses, tops
endfor
