"""`megabpdec plan`: sizing a job before it is queued."""
