"""Using a finished run: loading, scoring, predicting and exporting."""
