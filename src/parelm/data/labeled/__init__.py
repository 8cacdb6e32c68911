"""Examples with labels: classes, tags, trees and dialogues."""
