"""Train vision models that stay accurate under noise, blur, domain shift and attack."""
