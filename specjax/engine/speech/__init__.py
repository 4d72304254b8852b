"""Transcribing with Whisper: its special tokens, the rules for them, and recordings of any length."""
