"""This folder goes on PYTHONPATH, so that Python itself runs the script and finds us on the way."""
