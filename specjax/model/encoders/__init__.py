"""Encoders: networks that read a whole image, recording or text at once, before the decoder starts."""
