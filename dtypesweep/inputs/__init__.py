"""Texts, chats and calibration windows, as token ids."""
