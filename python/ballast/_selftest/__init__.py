"""`ballast selftest`: proves the product on the devices of this machine."""
