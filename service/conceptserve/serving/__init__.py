"""The gateway: REST, gRPC, cache, metrics and backends."""
