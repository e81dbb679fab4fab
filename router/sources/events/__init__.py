"""The exact prefix index, kept from KV events. Each way of getting them is one `EventSource`."""
