"""The edge benchmark: four slow devices on bad Wi-Fi, against one of them."""
