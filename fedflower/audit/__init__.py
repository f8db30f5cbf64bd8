"""What is wrong or odd in the sites' images: copies, doubtful labels, and sites that lie apart."""
