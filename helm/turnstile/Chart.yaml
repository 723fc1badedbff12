apiVersion: v2
name: turnstile
description: vLLM with Turnstile, a gateway that stops, aborts and remembers each turn correctly.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0" # For the preStop sleep action.
