"""What engines say through their own endpoints: their load, by scraping, and their caches, by KV events."""
