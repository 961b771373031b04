"""Reading users' files as conversations, and turning those into token ids and loss masks."""
