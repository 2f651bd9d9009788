"""One codec per protocol: it parses frames into `events`, and encodes the client's stream."""
