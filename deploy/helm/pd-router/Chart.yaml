apiVersion: v2
name: pd-router
description: An OpenAI-compatible prefill/decode router that places requests by live engine state
version: 0.1.0
appVersion: 0.1.0
