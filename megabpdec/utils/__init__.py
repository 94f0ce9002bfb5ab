"""What every package shares: files, logging, resources, the launcher environment and plug-ins."""
