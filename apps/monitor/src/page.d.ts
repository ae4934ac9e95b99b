/** A file of ../page as the build has bundled it. */
declare module 'page:*' {
  const text: string;
  export default text;
}
