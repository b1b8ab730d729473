"""What reports, the dashboard and notebooks show, and the notebooks' HTML."""
