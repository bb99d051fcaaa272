"""The offline calculator: AutoMFU, tracing of unknown models, and tile padding."""
