"""The routes that show the router at work: /metrics, the status page and /decisions."""
