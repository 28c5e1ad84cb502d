"""What figures are made of: cards, wires, headings, legends and charts."""
