export const tally = { declared: 0, passed: 0 };
