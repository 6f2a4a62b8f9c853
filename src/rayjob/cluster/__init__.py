"""Access to a Ray cluster: its REST API, credentials, tunnels and the `local` cluster."""
