"""What `llama-main inspect --android` tells an app's developer: LlmModule's arguments, and Kotlin to copy."""
