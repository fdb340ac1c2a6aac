"""Commands that look after the storage and the cluster: status, logs, clean, delete, doctor."""
