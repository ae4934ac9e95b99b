// Lets tests import .sql files as text, as the bundle does.
export default { process: (text) => ({ code: `module.exports = ${JSON.stringify(text)};` }) };
