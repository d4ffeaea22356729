"""From a request body to the tokens that the engine will see."""
