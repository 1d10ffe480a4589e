"""The Lightning adapters (`predict`) and the torch dataset of a token store (`dataset`)."""
