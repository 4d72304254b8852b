"""Images and recordings as people have them: finding, checking and decoding the files. It knows no model."""
