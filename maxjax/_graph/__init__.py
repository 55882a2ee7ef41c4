"""`Graph`, its recorder, its values and its weights. `maxjax.graph` exports them."""
