"""The service that a group shares: durable jobs, their HTTP API and dashboard pages."""
