/**
 * Reads or writes a buffer four bytes at a time. For runs of up to a few hundred bytes that is several times quicker
 * than single bytes, and than a call into the runtime. Making a view is not, so the latest is kept.
 */
export class Words {
  private bytes: Uint8Array | undefined;
  private view!: DataView;

  of(bytes: Uint8Array): DataView {
    if (bytes !== this.bytes) this.view = new DataView((this.bytes = bytes).buffer, bytes.byteOffset, bytes.length);
    return this.view;
  }
}
