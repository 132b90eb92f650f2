"""The backends that execute a `ForwardPlan`: a custom forward pass, and TransformerLens hooks as the fallback."""
