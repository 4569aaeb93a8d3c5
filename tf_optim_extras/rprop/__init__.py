"""iRprop− and iRprop+."""
