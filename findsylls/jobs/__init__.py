"""Jobs on files: one public function for each command. Each loads torch only if it runs a model."""
