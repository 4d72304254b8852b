"""The host side: text, requests, and the scheduler that feeds the device loop."""
