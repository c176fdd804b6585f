apiVersion: v2
name: baton
description: A router and pools of engines that serve a language model behind the OpenAI API
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
