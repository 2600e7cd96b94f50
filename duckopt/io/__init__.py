"""Where rows come from: files, frames and database connections."""
