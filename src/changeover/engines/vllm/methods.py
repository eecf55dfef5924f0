"""The methods that the plugin adds to `collective_rpc`. This needs no vLLM."""

COMMAND = "changeover"
"""As a method of `collective_rpc`, it takes a Command and gives every rank's Answer."""
STATUS = "changeover_status"
"""Gives the `version` being served, the `refusal` that a request would get now, and whether a command is
`holding` requests back."""
GREETING = ("check_health", 86399.25)
"""A method and a timeout. An unknown method leaves a multi-process engine's replies out of step for good, so
a client first asks in a way that vLLM without this plugin answers harmlessly."""
