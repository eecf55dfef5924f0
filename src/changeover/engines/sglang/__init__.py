"""SGLang, through its plugin entry point. Only `private` imports it."""
