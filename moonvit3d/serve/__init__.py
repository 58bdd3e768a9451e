"""An HTTP server with OpenAI's routes for embeddings and chat. `moonvit3d serve` runs it."""
