"""From files to crops: finding, decoding, sampling, colour and masks."""
