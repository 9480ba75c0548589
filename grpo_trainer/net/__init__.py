"""JSON over HTTP: routes, servers and clients."""
