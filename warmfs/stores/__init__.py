"""One module a service, behind the protocol in `base`."""
