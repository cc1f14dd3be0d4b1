"""What leaves the run folder: traces and models on the Hub, rows in Supabase, and archives of trials."""
