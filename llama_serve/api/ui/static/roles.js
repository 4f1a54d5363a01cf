// What a model's role lets it do.

export const writesText = ({ role }) => role === "chat" || role === "infill";
