"""Every command as one function. This is the only place that joins the parts."""
