"""The Lightning strategy, and what runs around each step."""
