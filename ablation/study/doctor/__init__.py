"""`ablate doctor`: tries what a study will need, on the devices that it will have."""
