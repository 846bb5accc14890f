"""What a user holds: the client, a prompt, a streamed turn and the sessions."""
