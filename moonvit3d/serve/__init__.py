"""An HTTP server with OpenAI's routes for embeddings and chat. `moonvit3d serve` runs it."""

from moonvit3d._utils.checks import require_extra

require_extra("serve", "Serving")
