"""Put stored state under a script, for `replay --script`."""
