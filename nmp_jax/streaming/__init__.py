"""The live concealer, models of packet loss, and playing a file through both."""
